package httpapi_test

import (
	"encoding/base64"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
)

func TestApprovalsArePagedWhileTheyAreAnswered(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	var runs []string
	for range 5 {
		r.stream(eventsOf(r.prompt("wait"))).until(events.TypeToolCall)
		run := r.prompt("call")
		r.stream(eventsOf(run)).until(events.TypeApprovalRequested)
		runs = append(runs, run)
	}
	assert.Equal(t, runs, r.pages("/v1/approvals?limit=2", "approvals.#.run", func(page []string) {
		r.do(200, "POST /v1/runs/"+page[1]+"/deny", "")
		r.finish(page[1])
	}))
	assert.Equal(t, []string{runs[0], runs[2], runs[4]}, r.pages("/v1/approvals?limit=3&agent=default", "approvals.#.run", nil))
	assert.Empty(t, r.pages("/v1/approvals?agent=other", "approvals.#.run", nil))
	r.refused(400, "cursor", "GET /v1/approvals?cursor="+base64.RawURLEncoding.EncodeToString([]byte(`{"id":"r_1"}`)), "")
}

func TestAnApprovalIsFoundBehindALongInbox(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	const busy = `{"text": "wait", "session": "busy"}`
	r.stream(eventsOf(r.prompt(busy))).until(events.TypeToolCall)
	inParallel(300, func(int) { r.prompt(busy) })
	assert.Empty(t, r.pages("/v1/approvals?", "approvals.#.run", nil))
	run := r.prompt("call")
	r.stream(eventsOf(run)).until(events.TypeApprovalRequested)
	assert.Equal(t, []string{run}, r.pages("/v1/approvals?", "approvals.#.run", nil))
}
