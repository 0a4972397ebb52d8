# k-means on all of the digits, unscaled. For a table of your own, set data.path and model.k.
steps: 300
batch_size: all
log_every: 5

data:
  name: digits
  holdout: 0
  scale: false  # set it to true if your columns have different units

model:
  name: kmeans
  k: 10
  starts: 10
  init: k-means++
  distance: euclidean
  tolerance: 1e-6
