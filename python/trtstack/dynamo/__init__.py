"""A worker for NVIDIA Dynamo, whose front end tokenizes, routes and writes the replies."""
