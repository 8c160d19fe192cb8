package results

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
)

// fixedKeys are the parts of a saved run whose keys are always the same, apart from its details.
type fixedKeys struct {
	Setup
	Totals
	*Client
	*Simulation
}

// MarshalJSON writes the run as one flat object. A latency that is unknown is null.
func (r Run) MarshalJSON() ([]byte, error) {
	fixed, err := json.Marshal(fixedKeys{r.Setup, r.Totals, r.Client, r.Simulation})
	if err != nil {
		return nil, err
	}
	objects := [][]byte{fixed}
	// Each figure is marshalled by itself, since a map of them all would lose their order.
	for _, metric := range r.Metrics() {
		for name, millis := range metric.All() {
			var value *float64
			if metric.Known() {
				value = &millis
			}
			figure, err := json.Marshal(map[string]*float64{name + "_" + metric.Key + "_ms": value})
			if err != nil {
				return nil, err
			}
			objects = append(objects, figure)
		}
	}
	if len(r.Records) > 0 {
		lists, err := json.Marshal(detailsOf(r.Records))
		if err != nil {
			return nil, err
		}
		objects = append(objects, lists)
	}
	return joinObjects(objects), nil
}

// joinObjects returns one JSON object with the members of several, none of which is empty.
func joinObjects(objects [][]byte) []byte {
	members := make([][]byte, len(objects))
	for i, object := range objects {
		members[i] = object[1 : len(object)-1]
	}
	return fmt.Appendf(nil, "{%s}", bytes.Join(members, []byte(",")))
}

// values are the keys of a saved run, for those that a struct cannot name or tell from zero.
type values map[string]json.RawMessage

func (v values) has(key string) bool { return v[key] != nil && string(v[key]) != "null" }

// UnmarshalJSON reads what [Run.MarshalJSON] writes, and what `vllm bench serve` saves.
func (r *Run) UnmarshalJSON(text []byte) error {
	var keys values
	if err := json.Unmarshal(text, &keys); err != nil {
		return err
	}
	if !keys.has("completed") || !keys.has("duration") {
		return errors.New(`no "completed" or no "duration": ` + wantResults)
	}
	var saved struct {
		fixedKeys
		details
	}
	if err := json.Unmarshal(text, &saved); err != nil {
		return err
	}
	if min(saved.Completed, saved.Failed, saved.Requests) < 0 || saved.DurationSeconds < 0 {
		return errors.New("a count of requests or the duration is negative")
	}
	records, err := saved.records()
	if err != nil {
		return err
	}

	*r = Run{Setup: saved.Setup, Summary: Summary{Totals: saved.Totals}, Simulation: saved.Simulation, Records: records}
	// vLLM writes two of the client's keys too, but says nothing of how punctual it was.
	if keys.has("p99_send_lateness_ms") {
		r.Client = saved.Client
	}
	r.countFailures(keys)
	return r.readMetrics(keys)
}

// countFailures fills in what vLLM leaves out: it saves no causes, and older versions no count.
func (r *Run) countFailures(keys values) {
	var recorded Totals
	for _, record := range r.Records {
		if record.Error != "" {
			recorded.addFailure(record.Error)
		}
	}
	if r.Failures == nil {
		r.Failures = recorded.Failures
	}
	switch {
	case keys.has("failed"):
	case len(r.Records) > 0 && len(r.Records) >= r.Completed:
		r.Failed = len(r.Records) - r.Completed
	case keys.has("num_prompts") && r.Requests >= r.Completed:
		r.Failed = r.Requests - r.Completed
	default:
		r.FailedUnknown = true
	}
}

// metricKey matches keys such as mean_ttft_ms and p99.9_itl_ms.
var metricKey = regexp.MustCompile(`^(mean|median|std|p[0-9.]+)_(\w+)_ms$`)

func (r *Run) readMetrics(keys values) error {
	metrics := map[string]*Stats{}
	for _, metric := range r.Metrics() {
		metrics[metric.Key] = metric.Stats
	}
	for key, value := range keys {
		found := metricKey.FindStringSubmatch(key)
		if found == nil || metrics[found[2]] == nil {
			continue
		}
		var millis float64 // null leaves it zero, which is unknown
		if err := json.Unmarshal(value, &millis); err != nil || millis < 0 {
			return fmt.Errorf("%s is %.60s: want milliseconds", key, value)
		}
		if err := metrics[found[2]].set(found[1], millis); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	return nil
}
