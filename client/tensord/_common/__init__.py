"""What the client and the server both use. Of the private code, the server needs only this,
and `_transport` to call other servers.
"""
