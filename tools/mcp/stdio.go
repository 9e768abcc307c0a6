package mcp

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/tools/internal/process"
)

const (
	// A server has exitWait to leave once its input closes, and termGrace after SIGTERM.
	exitWait, termGrace = 500 * time.Millisecond, time.Second
	maxMessage          = 16 << 20
	maxLogLine          = 16 << 10
)

var errMessageTooLarge = fmt.Errorf("it sent a message of over %d MiB", maxMessage>>20)

// stdioBackend carries a connection over a command's standard input and output. The SDK's own transport would
// end only the command, and not the processes that it started.
type stdioBackend struct {
	tree     *process.Tree
	stdin    *os.File
	messages *io.PipeReader
	stderr   *stderr
}

func (s *server) startProcess(conn *connection) (*stdioBackend, error) {
	env := process.CleanEnv(s.manager.opts.Env)
	maps.Copy(env, s.env)
	dir := s.cwd
	if !filepath.IsAbs(dir) {
		dir = filepath.Join(s.manager.opts.Dir, dir)
	}
	theirStdin, stdin, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirStdin.Close()

	p := &stdioBackend{stdin: stdin, stderr: &stderr{server: s}}
	stdout, theirStdout := io.Pipe()
	p.tree, err = process.Start(process.Command{
		Args: s.args, Dir: dir, Env: env, Stdin: theirStdin, Stdout: theirStdout, Stderr: p.stderr, Grace: termGrace,
	})
	if err != nil {
		stdin.Close()
		return nil, err
	}
	go func() {
		p.tree.Wait()
		theirStdout.Close()
	}()
	var messages *io.PipeWriter
	p.messages, messages = io.Pipe()
	go func() {
		messages.CloseWithError(s.copyMessages(conn, messages, stdout))
		_, _ = io.Copy(io.Discard, stdout) // A server that is leaving must not block on its output.
	}()
	return p, nil
}

// copyMessages drops banners and log lines, any one of which would end the connection.
func (s *server) copyMessages(conn *connection, to io.Writer, from io.Reader) error {
	lines := bufio.NewScanner(from)
	lines.Buffer(nil, maxMessage)
	for lines.Scan() {
		line := bytes.TrimSpace(lines.Bytes())
		// A proxy passes on a remote server's error as it is. The SDK would drop it, and wait until the timeout.
		if response := responseIn(line[:min(len(line), maxRefusal)]); response != nil && !hasOurID(response) && isAboutSession(response) {
			conn.fail(fmt.Errorf("%w: %w", errSessionLost, response.Error))
		}
		if _, err := jsonrpc.DecodeMessage(line); err != nil {
			s.logPrinted(string(line))
			continue
		}
		if _, err := fmt.Fprintf(to, "%s\n", line); err != nil {
			return err
		}
	}
	if lines.Err() != nil {
		return errMessageTooLarge
	}
	return nil
}

func (s *server) logPrinted(line string) {
	s.log.Debug("an MCP server printed", "line", s.redact(line))
}

func (p *stdioBackend) transport() sdk.Transport {
	return watchedTransport{&sdk.IOTransport{Reader: p.messages, Writer: p.stdin}}
}

func (p *stdioBackend) explain(err error) error {
	// After any other error the SDK closes the input, so an exit would be its effect.
	_, brokenPipe := errors.AsType[*os.PathError](err)
	hungUp := brokenPipe || errors.Is(err, io.EOF) || errors.Is(err, errDisconnected) || errors.Is(err, sdk.ErrConnectionClosed)
	if hungUp {
		if exited := p.awaitExit(); exited {
			err = fmt.Errorf("it ended (%s)", p.tree.Wait())
		}
	}
	if words := p.stderr.lastError(); words != "" {
		return fmt.Errorf("%w; it had printed: %s", err, words)
	}
	return err
}

func (p *stdioBackend) close(closeSession func()) {
	p.stdin.Close()
	p.messages.Close()
	if exited := p.awaitExit(); !exited {
		p.tree.Stop()
		p.tree.Wait()
	}
	closeSession()
}

// awaitExit waits briefly, and reports whether the server has exited by itself.
func (p *stdioBackend) awaitExit() bool {
	select {
	case <-p.tree.Done():
		return true
	case <-time.After(exitWait):
		return false
	}
}

var mentionsError = regexp.MustCompile(`(?i)error\b|panic|fatal`)

// stderr logs what a server prints, and keeps the line that best explains its end.
type stderr struct {
	server *server

	mu      sync.Mutex
	partial []byte
	recent  []string
}

func (e *stderr) Write(p []byte) (int, error) {
	const remembered = 30
	e.mu.Lock()
	defer e.mu.Unlock()
	for piece := range bytes.Lines(p) {
		e.partial = append(e.partial, piece[:min(len(piece), maxLogLine-len(e.partial))]...)
		if !bytes.HasSuffix(piece, []byte("\n")) {
			break
		}
		if line := string(bytes.TrimSpace(e.partial)); line != "" {
			e.server.logPrinted(line)
			e.recent = append(e.recent[max(0, len(e.recent)-remembered):], line)
		}
		e.partial = e.partial[:0]
	}
	return len(p), nil
}

// lastError returns the last line that names an error, since a stack trace often follows it, or else the last
// line.
func (e *stderr) lastError() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	var last, lastError string
	for _, line := range append(e.recent, string(bytes.TrimSpace(e.partial))) {
		last = cmp.Or(line, last)
		if mentionsError.MatchString(line) {
			lastError = line
		}
	}
	return cmp.Or(lastError, last)
}
