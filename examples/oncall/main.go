// Oncall turns a storm of alerts into one incident, and kills Keel while its diagnosis is under way.
package main

import (
	"context"
	"embed"
	"flag"
	"fmt"
	"os"
	"path"

	"example.com/examples/internal/demo"
)

//go:embed project
var project embed.FS

// storm is how many alerts fire. It is the batch's max, so the incident opens without waiting for quiet.
const storm = 200

func main() {
	deny := flag.Bool("deny", false, "have the engineer refuse the fix")
	flag.Parse()
	if flag.Arg(0) == "keel" {
		demo.Exit(serveKeel(flag.Arg(1), flag.Arg(2)))
	}
	s := &story{answer: "approve"}
	if *deny {
		s.answer = "deny"
	}
	demo.Main(s.tell)
}

type story struct {
	platform *platform
	keel     *keelProcess
	// answer is the engineer's.
	answer string
}

func (s *story) tell(ctx context.Context, dir string) (err error) {
	if err := os.CopyFS(dir, project); err != nil {
		return err
	}
	s.platform = newPlatform()
	defer s.platform.Close()
	s.keel, err = newKeelProcess(dir, s.platform.settings())
	if err != nil {
		return err
	}
	if err := s.keel.start(ctx); err != nil {
		return err
	}
	defer s.keel.kill()

	demo.Say("The checkout service fails on every pod. Alertmanager sends %d alerts.", storm)
	for pod := range storm {
		if err := s.platform.alert(ctx, s.keel.url(), "checkout", pod); err != nil {
			return err
		}
	}
	if err := s.untilTheVerdict(ctx); err != nil {
		return err
	}
	demo.Say("The platform's own count. The crash made nothing happen twice:")
	fmt.Printf("alerts %d, diagnoses %d, rollbacks %d\n", storm, s.platform.diagnoses.Load(), s.platform.rollbacks.Load())
	return nil
}

// untilTheVerdict plays the platform and the engineer, whichever steps the model chooses.
func (s *story) untilTheVerdict(ctx context.Context) error {
	for {
		var err error
		select {
		case <-ctx.Done():
			return ctx.Err()
		case job := <-s.platform.jobs:
			err = s.crashDuring(ctx, job)
		case message := <-s.platform.chat:
			demo.Say("In the chat: %q\n%s", message.Text, message.Link)
			if !message.Approval {
				return nil
			}
			demo.Say("The engineer follows the link, and answers: %s.", s.answer)
			err = post(ctx, s.keel.url()+"/v1/runs/"+path.Base(message.Link)+"/"+s.answer, s.keel.token, `{"by": "sam"}`)
		}
		if err != nil {
			return err
		}
	}
}

// crashDuring kills Keel while a diagnosis runs, and has the job report to the next process.
func (s *story) crashDuring(ctx context.Context, job job) error {
	demo.Say("They are one incident. A diagnosis of %s begins, as a long job.", job.Service)
	if err := s.keel.awaitParked(ctx); err != nil {
		return err
	}
	demo.Say("kill -9")
	s.keel.kill()
	if err := s.keel.start(ctx); err != nil {
		return err
	}
	demo.Say("The job ends, and posts its result to the URL that it was given before the crash.")
	return job.finish(ctx)
}
