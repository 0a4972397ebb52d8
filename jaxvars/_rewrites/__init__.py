"""The passes that change how a step is computed, but not what. `order` says when each runs."""
