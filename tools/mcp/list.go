package mcp

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/bus"
)

const (
	maxPages = 100
	// relistPause spares a server that announces changes without end.
	relistPause = 100 * time.Millisecond
	// A list is kept for its ttlMs, within these bounds.
	minTTL, maxTTL = 500 * time.Millisecond, time.Hour
	// announcedTTL is for a list with no ttlMs whose server announces changes, in case it misses one.
	announcedTTL = 5 * time.Minute
	// maxFailedLists is how many lists in a row may fail, after a call has, before a server counts as down.
	maxFailedLists = 3
)

// serve keeps the registry in step with a connection, until that is lost.
func (s *server) serve(conn *connection) error {
	var registered *toolList
	failures := 0
	// poll is the wait when nothing says how long the list holds. It grows while nothing changes.
	for poll := minTTL; ; poll = min(2*poll, maxBackoff) {
		list, err := conn.listTools(s.manager.timeouts.start)
		switch {
		case err == nil:
			failures = 0
			if registered == nil || !reflect.DeepEqual(list.tools, registered.tools) {
				poll = minTTL
				s.markUp(conn, list.tools)
			}
			registered = &list
		case registered == nil:
			return fmt.Errorf("list its tools: %w", err)
		case conn.ctx.Err() == nil:
			failures++
			if failures == 1 {
				poll = minTTL
				s.log.Warn("keeping an MCP server's old tools, since it did not list the new ones", "error", s.describe(err))
			}
			if failures >= maxFailedLists && conn.failing.Load() {
				conn.failIfIdle(fmt.Errorf("it answers neither calls nor a request for its tools: %w", err))
			}
		}
		wait := poll
		switch {
		case list.ttl > 0:
			wait = max(list.ttl, minTTL)
		case err == nil && conn.announcesChanges():
			wait = announcedTTL
		}
		select {
		case <-conn.toolsChanged:
		case <-time.After(wait - relistPause):
		case <-conn.ctx.Done():
		}
		if err := bus.Pause(conn.ctx, relistPause); err != nil {
			return err
		}
	}
}

// relist has the tools listed again soon.
func (conn *connection) relist() {
	select {
	case conn.toolsChanged <- struct{}{}:
	default:
	}
}

func (conn *connection) announcesChanges() bool {
	offers := conn.session.InitializeResult().Capabilities
	return offers != nil && offers.Tools != nil && offers.Tools.ListChanged
}

// toolList is all that a server offers.
type toolList struct {
	tools []*sdk.Tool
	// ttl is the shortest of its pages' ttlMs. It is 0 if one has none.
	ttl time.Duration
}

// listTools stops at a cursor that repeats, which the SDK's iterator follows for ever.
func (conn *connection) listTools(wait time.Duration) (toolList, error) {
	ctx, cancel := context.WithTimeout(conn.ctx, wait)
	defer cancel()
	list := toolList{ttl: maxTTL}
	for cursors := []string{""}; len(cursors) <= maxPages; {
		page, err := conn.listPage(ctx, cursors[len(cursors)-1])
		offers := conn.session.InitializeResult().Capabilities
		if rpcError(err) != nil && (offers == nil || offers.Tools == nil) && !conn.failing.Load() {
			return toolList{}, nil // It has only prompts or resources.
		}
		if err != nil {
			return toolList{}, err
		}
		list.tools = append(list.tools, page.Tools...)
		list.ttl = time.Duration(min(max(int64(page.TTLMs), 0), list.ttl.Milliseconds())) * time.Millisecond
		if slices.Contains(cursors, page.NextCursor) {
			return list, nil
		}
		cursors = append(cursors, page.NextCursor)
	}
	return toolList{}, fmt.Errorf("the list has over %d pages", maxPages)
}

// listPage returns a page of tools whose schemas are repaired, and have their numbers as the server wrote them.
func (conn *connection) listPage(ctx context.Context, cursor string) (sdk.ListToolsResult, error) {
	ctx, ex := withExchange(ctx)
	rounded, err := conn.session.ListTools(ctx, uncached(cursor))
	if err != nil {
		return sdk.ListToolsResult{}, err
	}
	var exact struct {
		Tools []struct {
			Name        string `json:"name"`
			InputSchema any    `json:"inputSchema"`
		} `json:"tools"`
	}
	if err := ex.decodeResult(&exact); err != nil {
		return sdk.ListToolsResult{}, err
	}
	schemas := map[string]any{}
	for _, t := range exact.Tools {
		schemas[t.Name] = t.InputSchema
	}
	page := *rounded // The SDK keeps its own, and reads it during calls.
	page.Tools = nil
	for _, t := range rounded.Tools {
		repaired := *t
		repaired.InputSchema = parameters(schemas[t.Name])
		page.Tools = append(page.Tools, &repaired)
	}
	return page, nil
}

// uncachedMark makes a cursor miss the SDK's cache, and is taken off before the request is sent. That cache
// would hide a change that was never announced, or was announced while a list was on its way.
const uncachedMark = "\x00"

func uncached(cursor string) *sdk.ListToolsParams {
	return &sdk.ListToolsParams{Cursor: uncachedMark + cursor}
}

// keepListFresh is sending middleware. It takes off [uncachedMark], and keeps the listen stream open.
func (conn *connection) keepListFresh(next sdk.MethodHandler) sdk.MethodHandler {
	return func(ctx context.Context, method string, req sdk.Request) (sdk.Result, error) {
		switch params := req.GetParams().(type) {
		case *sdk.ListToolsParams:
			params.Cursor = strings.TrimPrefix(params.Cursor, uncachedMark)
		case *sdk.SubscriptionsListenParams:
			go conn.listen(ctx, func(ctx context.Context) {
				_, _ = next(ctx, method, req) // A failure shows as the end of the stream.
			})
			return &sdk.SubscriptionsListenResult{}, nil
		}
		return next(ctx, method, req)
	}
}

// listen opens the stream on which a server announces changes, and opens it again whenever it ends, which
// the SDK does not. It has the tools listed each time, since they may have changed in the gap.
func (conn *connection) listen(ctx context.Context, open func(context.Context)) {
	for pause := minBackoff; ; pause = min(2*pause, maxBackoff) {
		began := time.Now()
		stream, cancel := context.WithCancel(ctx)
		stream, ex := withExchange(stream)
		open(stream)
		conn.relist()
		select {
		case <-ex.ended:
			ex.abandoned.Store(true)
		case <-conn.ctx.Done():
		}
		cancel()
		if time.Since(began) > pause {
			pause = minBackoff
		}
		if err := bus.Pause(conn.ctx, pause); err != nil {
			return
		}
	}
}
