// Payments triages the failed payments in a shop's own stream, and kills Keel while a refund waits for approval.
package main

import (
	"context"
	"embed"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"

	"github.com/nats-io/nats.go/jetstream"

	"example.com/examples/internal/demo"
	"github.com/keel-agents/keel/events"
)

//go:embed project
var project embed.FS

func main() {
	deny := flag.Bool("deny", false, "have the back office refuse the refund")
	flag.Parse()
	switch role := flag.Arg(0); role {
	case "keel":
		demo.Exit(serveKeel(flag.Arg(1), flag.Arg(2)))
	case "approve", "deny":
		demo.Exit(answerApprovals(flag.Arg(1), role == "approve"))
	}
	s := &story{answer: "approve"}
	if *deny {
		s.answer = "deny"
	}
	demo.Main(s.tell)
}

type story struct {
	shop *shop
	feed demo.Feed
	// answer is the back office's.
	answer string
}

func (s *story) tell(ctx context.Context, dir string) (err error) {
	if err := os.CopyFS(dir, project); err != nil {
		return err
	}
	s.shop, err = openShop(ctx, dir)
	if err != nil {
		return err
	}
	defer s.shop.close()
	s.feed, err = demo.Subscribe(s.shop.nc)
	if err != nil {
		return err
	}
	config := filepath.Join(dir, "project", "keel.yaml")
	waits, err := s.beforeTheCrash(ctx, config)
	if err != nil {
		return err
	}
	return s.afterTheCrash(ctx, config, waits)
}

// beforeTheCrash reports whether order 2 was left waiting, which a real model may not do.
func (s *story) beforeTheCrash(ctx context.Context, config string) (waits bool, err error) {
	kill, err := startKeel(ctx, s.shop.server.ClientURL(), config)
	if err != nil {
		return false, err
	}
	defer kill()

	demo.Say("Order 1 was charged twice. A refund of $20 needs nobody.")
	if err := s.shop.reportFailure(ctx, 1); err != nil {
		return false, err
	}
	if err := s.finish(ctx, "order-1"); err != nil {
		return false, err
	}

	demo.Say("So was order 2. A refund of $250 waits for approval.")
	if err := s.shop.reportFailure(ctx, 2); err != nil {
		return false, err
	}
	last, err := s.feed.Until(ctx, "order-2")
	if err != nil {
		return false, err
	}
	demo.Say("kill -9")
	return last.Type() == events.TypeApprovalRequested, nil
}

func (s *story) afterTheCrash(ctx context.Context, config string, waits bool) error {
	demo.Say("Order 3's card is declined while Keel is down. The event waits in the shop's stream.")
	if err := s.shop.reportFailure(ctx, 3); err != nil {
		return err
	}
	kill, err := startKeel(ctx, s.shop.server.ClientURL(), config)
	if err != nil {
		return err
	}
	defer kill()
	if err := s.finish(ctx, "order-3"); err != nil {
		return err
	}
	if waits {
		if err := s.askTheBackOffice(ctx); err != nil {
			return err
		}
		if err := s.finish(ctx, "order-2"); err != nil {
			return err
		}
	}

	demo.Say("The verdicts, as the shop reads them from shop.payments.triaged:")
	if err := s.printVerdicts(ctx, 3); err != nil {
		return err
	}
	demo.Say("The shop's books. The crash made no call happen twice:")
	s.shop.printBooks()
	return nil
}

// finish prints a session's run to its end.
func (s *story) finish(ctx context.Context, session string) error {
	for {
		last, err := s.feed.Until(ctx, session)
		if err != nil || last.Type() == events.TypeRunEnded {
			return err
		}
		if err := s.askTheBackOffice(ctx); err != nil {
			return err
		}
	}
}

func (s *story) askTheBackOffice(ctx context.Context) error {
	demo.Say("Another program finds the call that waits, and answers: %s.", s.answer)
	return program(ctx, s.answer, s.shop.server.ClientURL()).Run()
}

func (s *story) printVerdicts(ctx context.Context, count int) error {
	replies, err := s.shop.js.OrderedConsumer(ctx, "PAYMENTS", jetstream.OrderedConsumerConfig{FilterSubjects: []string{"shop.payments.triaged"}})
	if err != nil {
		return err
	}
	messages, err := replies.Messages()
	if err != nil {
		return err
	}
	defer messages.Stop()
	// A reply comes at least once, and its causationid names the event that it answers.
	for seen := map[string]bool{}; len(seen) < count; {
		msg, err := messages.Next(jetstream.NextContext(ctx))
		if err != nil {
			return err
		}
		var reply events.Event
		if err := json.Unmarshal(msg.Data(), &reply); err != nil {
			return err
		}
		if ended, ok := reply.Data.(events.RunEnded); ok && !seen[reply.CausationID] {
			seen[reply.CausationID] = true
			fmt.Printf("%-10s %s\n", reply.Session, ended.Result)
		}
	}
	return nil
}
