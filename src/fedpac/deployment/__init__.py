"""A plan run by real sites: what a site and the server each do and refuse. Only `flower/` knows the transport."""
