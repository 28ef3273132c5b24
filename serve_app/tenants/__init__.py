"""The tenants of `tenants_file`: their entries, the file's reloading, and their own limits."""
