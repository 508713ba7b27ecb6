"""One engine behind gRPC and HTTP. Each protocol turns its requests into a `Call`, and `Choice`s into its replies."""
