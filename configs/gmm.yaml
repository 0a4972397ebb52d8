# A Gaussian mixture on the digits. For a table of your own, set data.path and model.k.
steps: 200
batch_size: all
log_every: 5

data:
  name: digits
  holdout: 0.2

model:
  name: gmm
  k: 10
  covariance: full
  regularization: 0.01
