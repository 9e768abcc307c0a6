package httpapi

import (
	"cmp"
	"net/http"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
)

// Catalog is the config that a run would start with now.
type Catalog interface {
	// Resolve returns an agent as a run would pin it, or the error that would end that run at once.
	Resolve(agent string, started events.RunStarted) (events.AgentSpec, error)
	// NamedModels returns the models that the config names.
	NamedModels() []string
}

// checkPromptModel refuses a model that would only make a failed run. The refusal names other models, so
// it is for those who may choose one.
func (a *API) checkPromptModel(r *http.Request, agent, model string) error {
	if model == "" || !clientOf(r).May(auth.Operate) {
		return nil
	}
	if err := clientOf(r).RequireOnAgent(auth.Converse, agent); err != nil {
		return err
	}
	return a.checkModel(agent, events.RunStarted{PromptModel: model})
}

// checkForkModel refuses a model that would only make a failed fork.
func (a *API) checkForkModel(r *http.Request, model string) error {
	if model == "" {
		return nil
	}
	run, err := clientOf(r).Run(r.Context(), r.PathValue("run"))
	if err != nil {
		return err
	}
	return a.checkModel(run.Agent, events.RunStarted{Origin: &events.Origin{Model: model}})
}

func (a *API) checkModel(agent string, started events.RunStarted) error {
	catalog := a.opts.Catalog(agent)
	if catalog == nil {
		return nil
	}
	if _, err := catalog.Resolve(agent, started); err != nil {
		return invalid("%v", err)
	}
	return nil
}

// forkPreview is what a fork of a run uses unless it is given something else.
type forkPreview struct {
	Model  string   `json:"model,omitempty"`
	System *string  `json:"system,omitempty"`
	Models []string `json:"models,omitempty"`
	// Problem is why such a fork would fail at once.
	Problem string `json:"problem,omitempty"`
}

func (a *API) previewFork(w http.ResponseWriter, r *http.Request) error {
	first, err := clientOf(r).Start(r.Context(), r.PathValue("run"))
	if err != nil {
		return err
	}
	started, _ := first.Data.(events.RunStarted)
	origin := cmp.Or(started.Origin, &events.Origin{})
	preview := forkPreview{Model: cmp.Or(origin.Model, started.PromptModel), System: origin.System}
	catalog := a.opts.Catalog(first.Agent)
	if catalog == nil {
		return writeJSON(w, http.StatusOK, preview)
	}
	preview.Models = catalog.NamedModels()
	spec, err := catalog.Resolve(first.Agent, started)
	if err != nil {
		preview.Problem = err.Error()
	} else {
		preview.Model, preview.System = spec.Models[0].Name(), cmp.Or(origin.System, &spec.System)
	}
	return writeJSON(w, http.StatusOK, preview)
}
