// Package work is what every system does in the benchmark: the reference run, the
// load that repeats it, and the orders that a worker process takes. Begin with [Main], which
// each worker calls with its [System].
package work

import (
	"fmt"
	"strings"
)

// Shape is a run: Calls model steps that each call the tool echo, then one that
// streams the answer.
type Shape struct {
	Input string
	Calls int
	// Padding is added to each of the tool's results.
	Padding string
}

// Reference is the run that figures are for, unless they say otherwise.
var Reference = Shape{Input: "go", Calls: 3}

var tokens = func() (tokens []string) {
	for i := range 20 {
		tokens = append(tokens, fmt.Sprintf("tok%02d ", i))
	}
	return tokens
}()

// Answer is how every run must end.
var Answer = strings.Join(tokens, "")

// Reply is the model's: the text to echo, or else the answer.
type Reply struct {
	Echo string `json:"echo,omitempty"`
	Text string `json:"text,omitempty"`
}

// Model answers at once, but only to a history that reached it intact.
func (s Shape) Model(input string, results []string, stream func(token string)) (Reply, error) {
	if input != s.Input {
		return Reply{}, fmt.Errorf("the model was given the input %.40q", input)
	}
	// Each step checks the latest result, so a long run costs no more per step.
	if n := len(results); n > 0 && results[n-1] != s.Echo(greeting(n-1)) {
		return Reply{}, fmt.Errorf("the model was given %.40q as result %d", results[n-1], n)
	}
	if len(results) < s.Calls {
		return Reply{Echo: greeting(len(results))}, nil
	}
	for _, token := range tokens {
		stream(token)
	}
	return Reply{Text: Answer}, nil
}

// Echo is the tool.
func (s Shape) Echo(text string) string { return text + s.Padding }

func greeting(call int) string { return fmt.Sprintf("hello %d", call) }

// Loop is the agent, for a system that has only durable steps. The stream has no
// reader and is not stored.
func (s Shape) Loop(input string, model func(func() (Reply, error)) (Reply, error), tool func(func() (string, error)) (string, error)) (string, error) {
	var results []string
	for {
		reply, err := model(func() (Reply, error) { return s.Model(input, results, func(string) {}) })
		if err != nil || reply.Echo == "" {
			return reply.Text, err
		}
		result, err := tool(func() (string, error) { return s.Echo(reply.Echo), nil })
		if err != nil {
			return "", err
		}
		results = append(results, result)
	}
}
