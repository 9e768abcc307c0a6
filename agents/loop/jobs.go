package loop

import (
	"crypto/sha256"
	"encoding/hex"
	"time"

	"github.com/keel-agents/keel/events"
)

// A long job is a tool that only starts its work, and later posts the result with a token. The log has
// the token's hash, from before the job is started. So a result can come at any time after that, and
// nobody who reads the log, or a backup of it, can post one.

// Job is what the worker of a long job's call adds to its [CallInput].
type Job struct {
	// TokenHash is [HashToken] of the token that this delivery gives the job.
	TokenHash string
	Timeout   time.Duration
}

// HashToken returns what the log keeps of a job's token.
func HashToken(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}

// jobToken is a token that a call's job was given.
type jobToken struct{ hash, callID string }

// CallWithToken returns the call whose job was given a token, in any step, or "".
func CallWithToken(s *State, token string) string {
	hash := HashToken(token)
	for _, given := range s.jobTokens {
		if given.hash == hash {
			return given.callID
		}
	}
	return ""
}

// decideJob is [DecideCall] for a long job. If the worker that began it has died, the job is most
// likely under way, so the call waits for its result and is not yet unknown. An idempotent job is
// started again, and the tokens of all its tries stay valid.
func decideJob(c call, in CallInput) Decision {
	switch {
	case c.claim != nil && *c.claim == in.Claim:
		return CallTool{c}
	case c.claim != nil && c.claim.Delivery > in.Claim.Delivery:
		return Yield{}
	case c.claim == nil, in.Idempotent && in.Unserved == "":
		return Append{events.ToolStart{CallID: c.CallID, Name: c.Name, TokenHash: in.Job.TokenHash, Claim: in.Claim}}
	case !c.isJob: // A restore claimed it, so no job has a token that the log knows.
		return Append{c.interrupted("the worker that ran it stopped")}
	default:
		return Append{CallTool{c}.JobBegun(in.Job.Timeout)}
	}
}

// JobBegun returns the request by which the call waits for its job's result.
func (d CallTool) JobBegun(timeout time.Duration) events.AnswerRequested {
	return d.call.resultRequest(events.KindJob, timeout)
}

// TimesOutJob reports whether the timer of the event with a number would end the wait for a job.
func TimesOutJob(s *State, number int) bool {
	for _, c := range s.step.calls {
		if c.event == number && c.isJob && c.awaitsAnswer() {
			return true
		}
	}
	return false
}
