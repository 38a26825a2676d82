"""A model's config and a deployment to the matrices and caches that a step reads."""
