"""Runs sections on a Vulkan device. Importing any of this needs the Vulkan loader."""
