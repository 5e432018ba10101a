"""Dtypes, graph nodes and kernel descriptions. Pure data: nothing here touches a device."""
