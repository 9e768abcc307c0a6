package providers_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/openaichat"
)

// A provider works alone, with no runtime and no NATS server.
func Example() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"choices":[{"message":{"content":"Oslo."}}],"usage":{"prompt_tokens":9,"completion_tokens":2}}`)
	}))
	defer server.Close()

	model := providers.Chain(
		openaichat.New(providers.Endpoint{BaseURL: server.URL}),
		providers.Retry(time.Minute),
		providers.Timeout(10*time.Minute, 2*time.Minute),
	)
	res, err := model.Generate(context.Background(), providers.Request{
		Model:    "qwen3",
		Messages: []events.Message{{Role: events.RoleUser, Text: "What is the capital of Norway?"}},
	})
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Println(res.Text, res.Usage.Input, res.Usage.Output)
	// Output: Oslo. 9 2
}

// shouter is a custom provider.
type shouter struct{}

func (shouter) Generate(_ context.Context, req providers.Request) (events.LLMResponse, error) {
	answer := strings.ToUpper(req.Messages[len(req.Messages)-1].Text)
	if req.OnDelta != nil {
		for word := range strings.SplitAfterSeq(answer, " ") {
			req.OnDelta(providers.Delta{Text: word})
		}
	}
	return events.LLMResponse{Text: answer, Finish: events.FinishStop}, nil
}

// A custom provider is one method. It streams by calling OnDelta.
func ExampleProvider() {
	req := providers.Request{Messages: []events.Message{{Role: events.RoleUser, Text: "land ho"}}}
	for update, err := range providers.Stream(context.Background(), shouter{}, req) {
		switch {
		case err != nil:
			log.Print(err)
		case update.Response != nil:
			fmt.Println(update.Response.Finish)
		default:
			fmt.Printf("%q\n", update.Text)
		}
	}
	// Output:
	// "LAND "
	// "HO"
	// stop
}
