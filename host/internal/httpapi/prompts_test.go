package httpapi_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/host"
)

func TestWhatWouldBeIgnoredInAPromptIsRefused(t *testing.T) {
	const runs = "POST /v1/agents/default/runs"
	const form, parts = "application/x-www-form-urlencoded", "multipart/form-data; boundary=x"
	r := newRig(t, host.Options{}, obey)
	r.refused(400, `did you mean "session"?`, runs, `{"text": "hi", "sesion": "s"}`)
	r.refused(400, `"text" is missing`, runs, `{"state": {"token": "secret"}}`)
	r.refused(400, "not one JSON object", runs, `{"text": "hi", "state": {"token": "secret"},}`, "Content-Type", form)
	r.refused(400, `no header "Keel-Session"`, runs, "hi", "Keel-Session", "s")
	r.refused(400, `no parameter "session"`, runs+"?session=s", "hi")
	r.refused(400, "give it once", "GET /v1/runs?agent=a&agent=b", "")
	r.refused(415, `"attachments"`, runs, "--x\r\n\r\nhi\r\n--x--", "Content-Type", parts)
	r.refused(415, "multipart", "POST /v1/runs/r/approve", "--x\r\n\r\nhi\r\n--x--", "Content-Type", parts)
	assert.Empty(t, r.model.Requests())

	// As curl -d sends it.
	run := r.do(202, runs, "is a=b & c?", "Content-Type", form).Get("run").String()
	assert.Equal(t, "is a=b & c?", r.finish(run).Ended().Output)

	const onePixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
	r.finish(r.prompt(`{"state": {"token": "secret"}, "attachments": [{"data": "` + onePixel + `"}]}`))
	sent := string(r.model.Requests()[1].Body)
	assert.Contains(t, sent, "image/png")
	assert.NotContains(t, sent, "secret")
}
