"""Add, drop and rename the columns of a dataset, in a change that is made whole or not at all."""
