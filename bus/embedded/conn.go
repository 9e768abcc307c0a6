package embedded

import "net"

// conn is the client's end of a connection to the server. The server has no hooks around
// its writes to disk, so what must come before a write or before its acknowledgement is done here.
type conn struct {
	net.Conn
	server *Server
}

// connector makes a [conn] for each client.
type connector struct{ server *Server }

func (c connector) InProcessConn() (net.Conn, error) {
	pipe, err := c.server.nats.Load().InProcessConn()
	if err != nil {
		return nil, err
	}
	return conn{pipe, c.server}, nil
}

// Read holds back what the server says until the files that it has created can survive a power cut.
func (c conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n == 0 || c.server.folders == nil {
		return n, err
	}
	if err := c.server.folders.flush(); err != nil {
		c.server.fail(err)
		return 0, err
	}
	return n, err
}

// Write first sees that the disk has room for what the server is told.
func (c conn) Write(p []byte) (int, error) {
	c.server.disk.prepareWrite(p)
	return c.Conn.Write(p)
}
