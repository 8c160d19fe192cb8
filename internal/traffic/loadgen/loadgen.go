// Package loadgen sends a workload to an OpenAI-compatible server and times the replies.
//
// [Connect] returns a [Client] for one server, and [Client.Run] sends requests to it. Sends follow
// the clock, however many replies are outstanding, and latency counts from the time that a request
// was due. So a server that stalls can neither lower the load nor hide the stall.
package loadgen

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"math"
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

// Warm sends count requests like sample, one after another, with prompts that no workload has.
func (c *Client) Warm(ctx context.Context, sample workload.Request, count int) error {
	sample.Prefix = nil
	sample.Text = ""
	for i := range count {
		sample.ID = -1 - i
		record := c.send(ctx, c.encode(sample), c.clock.now())
		if record.Error != "" {
			return fmt.Errorf("a warmup request failed: %s", record.Error)
		}
	}
	return nil
}

// Run sends requests, whose arrivals count from now, and returns a record for each, in order of ID.
// A request that fails is a record too. If ctx ends first, Run returns its error with the records of
// the requests that had ended.
func (c *Client) Run(ctx context.Context, requests iter.Seq[workload.Request]) ([]results.Record, error) {
	r := &run{client: c, inFlight: make(chan struct{}, cmp.Or(c.config.Pace.Concurrency, math.MaxInt32))}

	// All that could hold up the first sends is done before the run's time starts.
	encoding, stopEncoding := context.WithCancel(ctx)
	calls := make(chan call, lookahead)
	primed := make(chan struct{})
	r.workers.Go(func() { c.encodeAll(encoding, requests, calls, sync.OnceFunc(func() { close(primed) })) })
	reserveDescriptors()
	<-primed

	r.origin = c.clock.now()
	r.sendAll(ctx, calls)
	stopEncoding()
	r.workers.Wait()
	slices.SortFunc(r.records, func(a, b results.Record) int { return cmp.Compare(a.ID, b.ID) })
	return r.records, ctx.Err()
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

// run is the state of one call of [Client.Run].
type run struct {
	client   *Client
	origin   time.Duration // the time on the client's clock that arrivals count from
	inFlight chan struct{} // has an entry for each request that is, up to the concurrency
	workers  sync.WaitGroup

	mu      sync.Mutex
	records []results.Record
}

// sendAll starts each call when it is due and there is room for it.
func (r *run) sendAll(ctx context.Context, calls <-chan call) {
	clock := r.client.clock
	pace := r.client.config.Pace
	var roomSince time.Duration // when the latest wait for room ended
	for next := range calls {
		due := r.origin + next.Arrival
		if err := clock.waitUntil(ctx, due); err != nil {
			return
		}
		select {
		case r.inFlight <- struct{}{}:
		default:
			r.inFlight <- struct{}{} // this needs no ctx, since the requests in flight end with it
			roomSince = clock.now()
		}
		if pace.Closed {
			due = clock.now()
			if pace.Duration > 0 && due-r.origin >= pace.Duration {
				return
			}
		}
		// Waiting for room is part of the latency, but it does not make the generator late.
		sendable := max(due, roomSince)
		r.workers.Go(func() { r.send(ctx, next, due, sendable) })
	}
}

func (r *run) send(ctx context.Context, next call, due, sendable time.Duration) {
	late := r.client.clock.now() - sendable
	record := r.client.send(ctx, next, due)
	record.Start = due - r.origin
	record.Late = late
	<-r.inFlight
	if record.Error != "" && ctx.Err() != nil {
		return // it was cut off by the end of the run, which is no failure of the server
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.records = append(r.records, record)
	if r.client.config.OnRecord != nil {
		r.client.config.OnRecord(record)
	}
}
