package events

import "time"

// Usage is what model calls consumed.
type Usage struct {
	// Input includes Cached and CacheWrite.
	Input int `json:"input"`
	// Output includes reasoning.
	Output int `json:"output"`
	// Cached is the input that was read from the provider's cache.
	Cached int `json:"cached"`
	// CacheWrite is the input that the provider charged for putting in its cache.
	CacheWrite int `json:"cache_write,omitempty"`
	// Dollars is 0 where the price is not known.
	Dollars float64 `json:"dollars,omitempty"`
	// Estimated says that some of this is Keel's estimate from the size of the text,
	// since a provider reported no count.
	Estimated bool `json:"estimated,omitempty"`
	// EstimatedInput is how much of Input is such an estimate.
	EstimatedInput int `json:"estimated_input,omitempty"`
}

// Plus returns the sum of two usages.
func (u Usage) Plus(v Usage) Usage {
	return Usage{
		Input:      u.Input + v.Input,
		Output:     u.Output + v.Output,
		Cached:     u.Cached + v.Cached,
		CacheWrite: u.CacheWrite + v.CacheWrite,
		Dollars:    u.Dollars + v.Dollars,

		Estimated:      u.Estimated || v.Estimated,
		EstimatedInput: u.EstimatedInput + v.EstimatedInput,
	}
}

// Budget bounds a run, its sub-agents included. A limit of 0 is off. The yaml
// tags are its keys in keel.yaml.
type Budget struct {
	// Tokens counts input and output.
	Tokens  int     `json:"tokens,omitempty" yaml:"tokens"`
	Dollars float64 `json:"dollars,omitempty" yaml:"dollars"`
	// Time counts model and tool calls, and no waiting.
	Time time.Duration `json:"time,omitempty" yaml:"time"`
}

// Price is in dollars per million tokens.
type Price struct {
	Input  float64 `json:"input" yaml:"input"`
	Output float64 `json:"output" yaml:"output"`
	// Cached and CacheWrite are the same as Input if they are 0.
	Cached     float64 `json:"cached,omitempty" yaml:"cached"`
	CacheWrite float64 `json:"cache_write,omitempty" yaml:"cache_write"`
}

// Of returns the cost of u in dollars.
func (p Price) Of(u Usage) float64 {
	micros := float64(u.Input)*p.Input + float64(u.Output)*p.Output
	if p.Cached > 0 {
		micros += float64(u.Cached) * (p.Cached - p.Input)
	}
	if p.CacheWrite > 0 {
		micros += float64(u.CacheWrite) * (p.CacheWrite - p.Input)
	}
	return micros / 1e6
}
