"""Test support: an MCP client, Blender processes, a fake add-on, mock web services and shared scripts."""
