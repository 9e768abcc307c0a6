package loop

import "github.com/keel-agents/keel/events"

// CheckQuota asks whether the quotas allow the run another step.
type CheckQuota struct {
	// follows is the number of the log's last event. An answer is void once the log has grown.
	follows int
}

func (CheckQuota) isDecision() {}

// QuotaCheck is what the quotas allow. Exceeded is nil if the run may go on.
type QuotaCheck struct {
	For      CheckQuota
	Exceeded *events.QuotaExceeded
}

// checkQuota returns nil if the run may take a step, and otherwise what finds that out or ends the run.
func checkQuota(s *State, in Input) Decision {
	check := CheckQuota{follows: s.Last.Sequence.Number}
	switch {
	case !in.HasQuotas:
		return nil
	case in.Quota == nil || in.Quota.For != check:
		return check
	case in.Quota.Exceeded != nil:
		return endOverQuota(s, in.Quota.Exceeded)
	}
	return nil
}

// endOverQuota logs the quota with the run's end, which is how that decision is verified.
func endOverQuota(s *State, quota *events.QuotaExceeded) Decision {
	if quota.Unpriced != "" {
		failure := &events.Error{Source: events.SourcePrompt, Message: quota.Error()}
		return endRun(s, events.RunEnded{Status: events.StatusError, Error: failure, Quota: quota})
	}
	return endRun(s, events.RunEnded{Status: events.StatusOverBudget, Spent: quota.Limit, Quota: quota})
}
