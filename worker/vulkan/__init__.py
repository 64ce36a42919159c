"""A thin, typed layer over Vulkan. Importing `api` needs the loader; the rest of Lahar does not."""
