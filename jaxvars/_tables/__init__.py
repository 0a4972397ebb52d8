"""People's files as tables, and tables as a model's inputs. Nothing here knows of runs."""
