package llm

import (
	"bytes"
	"context"
	"io"
	"net/http"

	"github.com/keel-agents/keel/providers"
)

// onResponseKey carries a request's OnResponse through an SDK to [Service.Do].
type onResponseKey struct{}

func withOnResponse(ctx context.Context, onResponse func(providers.RawResponse)) context.Context {
	return context.WithValue(ctx, onResponseKey{}, onResponse)
}

// record has a response reported when its body is closed, if the request asks for that.
func record(ctx context.Context, res *http.Response) {
	if report, _ := ctx.Value(onResponseKey{}).(func(providers.RawResponse)); report != nil {
		res.Body = &recordedBody{ReadCloser: res.Body, report: report, raw: providers.RawResponse{Status: res.StatusCode, Header: res.Header.Clone()}}
	}
}

// recordedBody keeps what is read of a body. Its readers bound that.
type recordedBody struct {
	io.ReadCloser
	report func(providers.RawResponse)
	raw    providers.RawResponse
}

func (b *recordedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.raw.Body = append(b.raw.Body, p[:n]...)
	return n, err
}

func (b *recordedBody) Close() error {
	err := b.ReadCloser.Close()
	if b.report == nil {
		return err
	}
	for event, malformed := range split(bytes.NewReader(b.raw.Body)) {
		if malformed != nil {
			break // Body still has the rest.
		}
		if bytes.HasPrefix(event, []byte("{")) && string(event) != keepAlive {
			b.raw.Events = append(b.raw.Events, event)
		}
	}
	b.report(b.raw)
	b.report = nil
	return err
}
