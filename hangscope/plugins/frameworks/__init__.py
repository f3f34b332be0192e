"""The waits and fixes of the training frameworks that `hangscope.frameworks` describes."""
