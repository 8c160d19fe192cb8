// Package loadgen sends a workload to an OpenAI-compatible server and times the replies.
//
// Sends follow the clock, however many replies are outstanding, and latency counts from the time
// that a request was due. So a server that stalls can neither lower the load nor hide the stall.
package loadgen

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/bucketwarm/bucketwarm/internal/traffic/results"
	"github.com/bucketwarm/bucketwarm/internal/traffic/workload"
)

// DefaultTimeout leaves room for several compile stalls in one request.
const DefaultTimeout = 10 * time.Minute

// lookahead is how many requests are encoded before they are due.
const lookahead = 256

// Config says where and how to send. Only URL is needed.
type Config struct {
	// URL is the server's address, with or without /v1 or the endpoint after it.
	URL    string
	Model  string // empty means the first that the server lists
	APIKey string
	// Chat uses /v1/chat/completions. Its prompts are text, as those of completions are with Text.
	Chat, Text bool
	// StopAtEOS lets replies end early. Otherwise ignore_eos is sent, and a short reply fails.
	StopAtEOS bool
	Timeout   time.Duration // for each request; zero means DefaultTimeout
	Seed      uint64        // of the prompts

	Pace  workload.Pace
	Clock *Clock // nil means one that never pauses
	// OnRecord, if set, is called as each request ends, for one at a time.
	OnRecord func(results.Record)
}

// Warm sends n requests like sample, one after another, with prompts that no workload has.
func (c *Client) Warm(ctx context.Context, sample workload.Request, n int) error {
	for i := range n {
		sample.ID, sample.Prefix, sample.Text = -1-i, nil, ""
		if r := c.send(ctx, c.encode(sample), c.clock.now()); r.Error != "" {
			return fmt.Errorf("a warmup request failed: %s", r.Error)
		}
	}
	return nil
}

// Run sends requests, whose arrivals count from now, and returns a record for each, in order of ID.
// A request that fails is a record too. If ctx ends first, Run returns its error with the records of
// the requests that had ended.
func (c *Client) Run(ctx context.Context, requests iter.Seq[workload.Request]) ([]results.Record, error) {
	var (
		running sync.WaitGroup
		mu      sync.Mutex
		records []results.Record
	)
	encoding, stopEncoding := context.WithCancel(ctx)
	calls, primed := make(chan call, lookahead), make(chan struct{})
	running.Go(func() { c.encodeAll(encoding, requests, calls, sync.OnceFunc(func() { close(primed) })) })
	reserveDescriptors()
	<-primed

	pace, origin := c.config.Pace, c.clock.now()
	room := make(chan struct{}, cmp.Or(pace.Concurrency, 1<<30))
	var unblocked time.Duration
	for next := range calls {
		due := origin + next.Arrival
		if c.clock.waitUntil(ctx, due) != nil {
			break
		}
		select {
		case room <- struct{}{}:
		default:
			room <- struct{}{} // the requests in flight end with ctx
			unblocked = c.clock.now()
		}
		if pace.Closed {
			if due = c.clock.now(); pace.Duration > 0 && due-origin >= pace.Duration {
				break
			}
		}
		sendable := max(due, unblocked) // waiting for room is not lateness
		running.Go(func() {
			late := c.clock.now() - sendable
			r := c.send(ctx, next, due)
			r.Start, r.Late = due-origin, late
			<-room
			if r.Error != "" && ctx.Err() != nil {
				return
			}
			mu.Lock()
			defer mu.Unlock()
			records = append(records, r)
			if c.config.OnRecord != nil {
				c.config.OnRecord(r)
			}
		})
	}
	stopEncoding()
	running.Wait()
	slices.SortFunc(records, func(a, b results.Record) int { return a.ID - b.ID })
	return records, ctx.Err()
}

// encodeAll fills calls and closes it. It calls primed once it is as far ahead as it can get.
func (c *Client) encodeAll(ctx context.Context, requests iter.Seq[workload.Request], calls chan<- call, primed func()) {
	defer close(calls)
	defer primed()
	for request := range requests {
		if len(calls) == cap(calls) {
			primed()
		}
		select {
		case calls <- c.encode(request):
		case <-ctx.Done():
			return
		}
	}
}
