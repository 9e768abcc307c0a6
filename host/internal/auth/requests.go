package auth

import "context"

// SaveRequest records the id of the prompt or the call that one of the caller's requests stands for.
func (c *Client) SaveRequest(ctx context.Context, request, id string) error {
	if err := c.id.require(Converse); err != nil {
		return err
	}
	return c.store.SaveRequest(ctx, c.id.Owner(), request, id)
}

// SavedRequest returns the id that [Client.SaveRequest] last recorded for a request within a day, or "".
func (c *Client) SavedRequest(ctx context.Context, request string) (string, error) {
	return c.store.Request(ctx, c.id.Owner(), request)
}
