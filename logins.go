package keel

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// LoginMCP logs every runtime in to a remote MCP server, with OAuth's browser flow. It calls browser
// with the URL for a person to visit. That must return the query with which the browser then comes
// to redirectURL, which is on loopback, within ten minutes.
//
// A runtime exchanges the code and stores the tokens, so they never reach this client. LoginMCP returns
// the server's status in that runtime. It fails with [ErrNoRuntime] if no process has the tools role.
func (c *Client) LoginMCP(
	ctx context.Context, name, redirectURL string, browser func(ctx context.Context, authorizationURL string) (url.Values, error),
) (status events.ServerStatus, err error) {
	reply, err := c.bus.Requests.Send(ctx, bus.MCPSubject("login", name), []byte(redirectURL))
	if err != nil {
		return status, err
	}
	var begun bus.MCPLogin
	if err := json.Unmarshal(reply, &begun); err != nil {
		return status, err
	}
	query, err := browser(ctx, begun.URL)
	if err != nil {
		return status, err
	}
	reply, err = c.bus.Requests.Send(ctx, bus.MCPSubject("redirect", begun.ID), []byte(query.Encode()))
	if errors.Is(err, ErrNoRuntime) {
		return status, fmt.Errorf("the login to %s took over ten minutes, or its runtime has stopped; begin it again", name)
	}
	if err != nil {
		return status, err
	}
	err = json.Unmarshal(reply, &status)
	return status, err
}

// LogoutMCP has every runtime forget its login to an MCP server, within 5 s. It fails if there is
// no login, and with [ErrNoRuntime] if no process has the tools role.
func (c *Client) LogoutMCP(ctx context.Context, name string) error {
	_, err := c.bus.Requests.Send(ctx, bus.MCPSubject("logout", name), nil)
	return err
}
