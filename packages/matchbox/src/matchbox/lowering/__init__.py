"""From the graph that Dynamo captures for one example to graphs on the rows of a batch."""
