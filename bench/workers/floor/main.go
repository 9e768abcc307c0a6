// The floor worker is JetStream with no runtime on it. A run is one stored prompt,
// as many guarded appends as Keel's log has events, each awaited, and the answer's
// tokens over core NATS. Nothing is encoded, consumed or looked up.
package main

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bench/internal/work"
)

// envelope stands for a CloudEvent's attributes.
var envelope = strings.Repeat("x", 300)

func main() { work.Main(start) }

type floor struct {
	nc    *nats.Conn
	js    jetstream.JetStream
	shape work.Shape
}

func start(ctx context.Context, setup work.Setup) (work.System, error) {
	ns, err := server.NewServer(&server.Options{
		JetStream: true, StoreDir: setup.Dir, DontListen: true, NoSigs: true, SyncAlways: setup.Flush, SyncInterval: time.Second,
	})
	if err != nil {
		return work.System{}, err
	}
	ns.Start()
	if !ns.ReadyForConnections(time.Minute) {
		return work.System{}, errors.New("the NATS server did not start")
	}
	f := floor{shape: setup.Shape}
	f.nc, err = nats.Connect("", nats.InProcessServer(ns))
	if err != nil {
		return work.System{}, err
	}
	f.js, err = jetstream.New(f.nc)
	if err != nil {
		return work.System{}, err
	}
	for _, name := range []string{"prompt", "log"} {
		if _, err := f.js.CreateStream(ctx, jetstream.StreamConfig{Name: name, Subjects: []string{name + ".>"}}); err != nil {
			return work.System{}, err
		}
	}
	return work.Loading(f.run, func() error {
		f.nc.Close()
		ns.Shutdown()
		return nil
	}), nil
}

func (f floor) run(ctx context.Context, id string) (string, error) {
	chunks := make(chan *nats.Msg, len(work.Answer))
	sub, err := f.nc.ChanSubscribe("chunk."+id, chunks)
	if err != nil {
		return "", err
	}
	defer func() { _ = sub.Unsubscribe() }()
	_, err = f.js.Publish(ctx, "prompt."+id, []byte(f.shape.Input))

	var last uint64
	store := func(kind, data string) {
		var ack *jetstream.PubAck
		if err != nil {
			return
		}
		guard := jetstream.WithExpectLastSequenceForSubject(last, "log."+id+".>")
		ack, err = f.js.Publish(ctx, "log."+id+"."+kind, []byte(envelope+data), guard)
		if err == nil {
			last = ack.Sequence
		}
	}
	store("run.started", f.shape.Input)
	for results := []string{}; err == nil; {
		store("step.start", "")
		reply, refused := f.shape.Model(f.shape.Input, results, func(token string) {
			err = errors.Join(err, f.nc.Publish(sub.Subject, []byte(token)))
		})
		err = errors.Join(err, refused)
		store("llm.response", reply.Echo+reply.Text)
		if reply.Echo == "" {
			store("step.end", "")
			store("run.ended", reply.Text)
			break
		}
		store("tool.call", reply.Echo)
		results = append(results, f.shape.Echo(reply.Echo))
		store("tool.result", results[len(results)-1])
		store("step.end", "")
	}
	// One connection keeps order, so the chunks came before the last ack.
	var answer strings.Builder
	for len(chunks) > 0 {
		answer.Write((<-chunks).Data)
	}
	return answer.String(), err
}
