"""HTTP only: routes, request models, reply encoding, streams and logs."""
