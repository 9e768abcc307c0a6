// The restate worker is a Restate server with one partition, and a workflow in its Go SDK.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"

	restate "github.com/restatedev/sdk-go"
	"github.com/restatedev/sdk-go/server"

	"github.com/keel-agents/keel/bench/internal/work"
)

func main() { work.Main(start) }

func start(ctx context.Context, setup work.Setup) (work.System, error) {
	stop, err := startServer(setup)
	if err != nil {
		return work.System{}, err
	}
	service, err := serveAgent(setup.Shape)
	if err != nil {
		return work.System{}, err
	}
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1024}}
	err = work.Await(ctx, "Restate", func(ctx context.Context) error {
		_, err := post[struct{}](ctx, client, "http://"+admin+"/deployments", map[string]string{"uri": "http://" + service})
		return err
	})
	if err != nil {
		return work.System{}, err
	}
	run := func(ctx context.Context, id string) (string, error) {
		return post[string](ctx, client, "http://"+ingress+"/Agent/"+id+"/run", setup.Shape.Input)
	}
	// The ingress learns of the deployment a little later.
	err = work.Await(ctx, "Restate's ingress", func(ctx context.Context) error { return work.Check(run(ctx, "first")) })
	return work.Loading(run, stop), err
}

func serveAgent(shape work.Shape) (address string, err error) {
	agent := restate.NewWorkflow("Agent").Handler("run", restate.NewWorkflowHandler(func(ctx restate.WorkflowContext, input string) (string, error) {
		return shape.Loop(input, step[work.Reply](ctx), step[string](ctx))
	}))
	quiet := slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError})
	handler, err := server.NewRestate().WithLogger(quiet, true).Bind(agent).Handler()
	if err != nil {
		return "", err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	s := &http.Server{Handler: handler, Protocols: &http.Protocols{}}
	s.Protocols.SetUnencryptedHTTP2(true)
	go func() { _ = s.Serve(listener) }() // It serves until the process ends.
	return listener.Addr().String(), nil
}

func step[T any](ctx restate.Context) func(func() (T, error)) (T, error) {
	return func(do func() (T, error)) (T, error) {
		return restate.Run(ctx, func(restate.RunContext) (T, error) { return do() })
	}
}

func post[Out, In any](ctx context.Context, client *http.Client, url string, in In) (out Out, err error) {
	body, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return out, err
	}
	req.Header.Set("Content-Type", "application/json")
	res, err := client.Do(req)
	if err != nil {
		return out, err
	}
	defer res.Body.Close()
	body, err = io.ReadAll(res.Body)
	if err != nil {
		return out, err
	}
	if res.StatusCode >= http.StatusMultipleChoices {
		return out, fmt.Errorf("%s: %s", res.Status, body)
	}
	err = json.Unmarshal(body, &out)
	return out, err
}
