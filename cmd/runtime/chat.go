package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/local"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// maxChatStores is how many chats may be open in a folder beside the process that has its main store.
const maxChatStores = 64

// chat is runtime --chat. A store takes one process at a time, so a chat that finds the main one in
// use takes a store of its own inside it. It then shares nothing with the other process: it needs no
// port, has its own model and workspace, and either may exit.
type chat struct {
	*flags
	opts    host.Options
	records conversations
	current conversation
	// recorded says that an earlier chat has had the session, so that only its store will do.
	recorded bool
}

func runChat(ctx context.Context, f *flags, opts host.Options) error {
	c := &chat{flags: f, opts: opts}
	if err := c.findConversation(); err != nil {
		return err
	}
	for ; c.current.Store <= maxChatStores; c.current.Store++ {
		err := withHost(ctx, f, c.hostOptions(), c.talk)
		if !errors.Is(err, embedded.ErrLocked) {
			return err
		}
		if server, serving := c.servingRuntime(); serving && c.current.Store == 0 && c.current.Session != "" {
			return c.talkThrough(ctx, server)
		}
		if c.recorded {
			return fmt.Errorf("the conversation %s is in a store that another chat has open; leave that chat first, or begin a new conversation with runtime --chat",
				c.current.Session)
		}
	}
	return fmt.Errorf("%d chats are open in this folder already; leave one", maxChatStores)
}

// findConversation works out the session and the store that the flags ask for.
func (c *chat) findConversation() error {
	c.records = conversations(filepath.Join(c.opts.Data, local.ChatsDir, "conversations"))
	if c.opts.NATS != "" {
		dir, err := local.Dir()
		if err != nil {
			dir = c.opts.Data
		}
		c.records = conversations(filepath.Join(dir, "conversations", naming.Digest(c.opts.NATS)))
	}
	folder := config.Absolute(cmp.Or(c.workspace, "."))
	session := c.session
	if c.resume {
		latest, err := c.records.latest(c.agent, folder)
		if err != nil {
			return fmt.Errorf("find the latest conversation: %w", err)
		}
		if latest.Session == "" {
			c.notice("There is no conversation to continue in this folder, so this is a new one.")
		}
		session = latest.Session
	}
	earlier, recorded := c.records.find(c.agent, session)
	c.current, c.recorded = conversation{Agent: c.agent, Session: session, Folder: folder, Store: earlier.Store}, recorded
	return nil
}

func (c *chat) hostOptions() host.Options {
	opts := c.opts
	if c.current.Store > 0 {
		opts.Data = filepath.Join(opts.Data, local.ChatsDir, strconv.Itoa(c.current.Store))
		opts.Roles = []host.Role{host.RoleAgents, host.RoleTools} // Or each schedule and watched file would fire twice.
	}
	return opts
}

// talk holds the conversation on the chat's own host.
func (c *chat) talk(ctx context.Context, h *host.Host) error {
	d, err := newDialog(ctx, h, c.flags, c.opts)
	if err != nil {
		return err
	}
	for _, agent := range h.Specs() {
		if agent.Name == c.agent { // On a shared server, it may be another runtime's.
			c.notice(fmt.Sprintf("Keel %s. Model: %s. Folder: %s.", keel.Version, cmp.Or(c.model, models(agent)), folder(agent, c.opts.HostName)))
		}
	}
	if c.current.Store > 0 && !c.recorded {
		c.notice(fmt.Sprintf("Another process has the store %s, so this conversation is kept in %s.", c.opts.Data, c.hostOptions().Data))
	}
	return c.converse(ctx, d)
}

// servingRuntime returns the runtime that has the main store, if it has a port.
func (c *chat) servingRuntime() (local.Runtime, bool) {
	running := local.Running()
	i := slices.IndexFunc(running, func(r local.Runtime) bool { return r.Store == config.Absolute(c.opts.Data) && r.NATS != "" })
	if i < 0 {
		return local.Runtime{}, false
	}
	return running[i], true
}

// talkThrough goes on with a session of a serving runtime's store, as kctl chat would.
func (c *chat) talkThrough(ctx context.Context, server local.Runtime) error {
	if c.workspace != "" {
		return errors.New("the runtime that is serving has this conversation, and --workspace cannot change its folder; leave that out, or stop the runtime")
	}
	url := "nats://" + server.NATS
	nc, err := local.Connect(url, nats.Name("keel chat"), bus.StayConnected, nats.IgnoreAuthErrorAbort(), nats.NoCallbacksAfterClientClose(),
		nats.DisconnectErrHandler(func(*nats.Conn, error) {
			fmt.Fprintln(c.console.Log, "the runtime has stopped; start it again, or leave and come back with --continue")
		}))
	if err != nil {
		return fmt.Errorf("connect to the runtime that has the store: %w", err)
	}
	defer nc.Close()
	client, err := keel.New(nc)
	if err != nil {
		return err
	}
	d := &cli.Dialog{Client: client, Console: c.console, JSON: c.json, Server: url}
	if err := checkModelFlag(ctx, d, c.flags); err != nil {
		return err
	}
	c.notice(fmt.Sprintf("Keel %s. The runtime at %s has this conversation, and does its work.", keel.Version, url))
	return c.converse(ctx, d)
}

func (c *chat) converse(ctx context.Context, d *cli.Dialog) error {
	return d.Chat(ctx, cli.Conversation{Agent: c.agent, Session: c.current.Session, Model: c.model, OnPrompt: func(session string) {
		c.current.Session = session
		if err := c.records.save(c.current); err != nil {
			c.opts.Logger.Warn("--continue will not find this conversation", "error", err)
		}
	}})
}

func (c *chat) notice(line string) {
	fmt.Fprintln(c.console.Err, cli.Palette(c.console.Colour()).Dim(text.Printable(line)))
}
