package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nats.go/micro"
)

// shop is the system that you already have: a NATS server, a stream and a service. It knows nothing of Keel.
type shop struct {
	server *server.Server
	nc     *nats.Conn
	js     jetstream.JetStream

	mu     sync.Mutex
	orders map[int]*order
	// paid holds the Idempotency-Key of each refund.
	paid map[string]bool
}

type order struct {
	Price   float64 `json:"price"`
	Charged float64 `json:"charged"`

	lookups, refunds int
}

type request struct {
	Order  int     `json:"order"`
	Amount float64 `json:"amount"`
}

func openShop(ctx context.Context, dir string) (_ *shop, err error) {
	s := &shop{paid: map[string]bool{}, orders: map[int]*order{
		1: {Price: 20, Charged: 40}, 2: {Price: 250, Charged: 500}, 3: {Price: 80, Charged: 0},
	}}
	s.server, err = server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: dir, NoSigs: true})
	if err != nil {
		return nil, err
	}
	s.server.Start()
	if err := s.serve(ctx); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *shop) serve(ctx context.Context) (err error) {
	if !s.server.ReadyForConnections(time.Minute) {
		return errors.New("the shop's NATS server did not start")
	}
	s.nc, err = nats.Connect(s.server.ClientURL(), nats.Timeout(time.Minute))
	if err != nil {
		return err
	}
	s.js, err = jetstream.New(s.nc, jetstream.WithDefaultTimeout(time.Minute))
	if err != nil {
		return err
	}
	if _, err := s.js.CreateStream(ctx, jetstream.StreamConfig{Name: "PAYMENTS", Subjects: []string{"shop.payments.>"}}); err != nil {
		return err
	}
	service, err := micro.AddService(s.nc, micro.Config{Name: "orders", Version: "1.0.0"})
	if err != nil {
		return err
	}
	group := service.AddGroup("shop.orders")
	return errors.Join(group.AddEndpoint("get", s.handler(s.get)), group.AddEndpoint("refund", s.handler(s.refund)))
}

func (s *shop) close() {
	s.nc.Close()
	s.server.Shutdown()
	s.server.WaitForShutdown()
}

// handler answers with the order as it then stands. The model is told of an error.
func (s *shop) handler(do func(o *order, in request, key string) error) micro.HandlerFunc {
	return func(req micro.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		var in request
		if err := json.Unmarshal(req.Data(), &in); err != nil || s.orders[in.Order] == nil {
			_ = req.Error("404", "no such order", nil)
		} else if err := do(s.orders[in.Order], in, req.Headers().Get("Idempotency-Key")); err != nil {
			_ = req.Error("409", err.Error(), nil)
		} else {
			_ = req.RespondJSON(s.orders[in.Order])
		}
	}
}

func (s *shop) get(o *order, _ request, _ string) error {
	o.lookups++
	return nil
}

func (s *shop) refund(o *order, in request, key string) error {
	if s.paid[key] {
		return nil
	}
	// Only the whole will do, so small refunds are no way around the approval.
	if owed := max(o.Charged-o.Price, 0); owed == 0 || in.Amount != owed {
		return fmt.Errorf("the customer is owed $%g", owed)
	}
	s.paid[key] = true
	o.Charged -= in.Amount
	o.refunds++
	return nil
}

func (s *shop) reportFailure(ctx context.Context, order int) error {
	_, err := s.js.Publish(ctx, "shop.payments.failed", fmt.Appendf(nil, `{"order": %d}`, order))
	return err
}

func (s *shop) printBooks() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(s.orders)) {
		o := s.orders[id]
		fmt.Printf("order-%d    price $%g, charged $%g, lookups %d, refunds %d\n", id, o.Price, o.Charged, o.lookups, o.refunds)
	}
}
