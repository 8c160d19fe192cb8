package bench

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"strconv"
	"strings"
)

// The defaults of `vllm bench serve`.
const (
	defaultHost      = "127.0.0.1"
	defaultPort      = 8000
	defaultPrompts   = 1000
	defaultInputLen  = 1024
	defaultOutputLen = 128
)

// Pasted has the parts of a `vllm bench serve` command line that [Options] has no field for.
type Pasted struct {
	// Serve means that the line has the word serve, as the whole command does.
	Serve bool

	Host     string
	Port     int
	Endpoint string
	// ServedModel is the model's name in requests, where Options has the name of its weights.
	ServedModel string
	Dataset     string
}

// Adopt completes the options from a pasted command line.
//
// A line that says serve or names a dataset gets the workload that vLLM would send, which by
// default is 1,000 random prompts, all at once. Any other keeps our own defaults.
func (o *Options) Adopt(pasted Pasted) error {
	url, err := pasted.url(o.Client.URL)
	if err != nil {
		return err
	}
	o.Client.URL = url
	o.Client.Model = cmp.Or(pasted.ServedModel, o.Client.Model)
	if !pasted.Serve && pasted.Dataset == "" {
		return nil
	}

	spec := &o.Workload
	dataset := pasted.Dataset
	if dataset == "" && spec.Trace == "" {
		dataset = "random"
	}
	switch dataset {
	case "":
	case "random":
		spec.Trace = ""
		spec.Input = cmp.Or(spec.Input, defaultInputLen)
		spec.Output = cmp.Or(spec.Output, defaultOutputLen)
	case "sharegpt", "burstgpt":
		if spec.Trace == "" {
			return fmt.Errorf("--dataset-name %s needs its file: give --dataset-path", dataset)
		}
	default:
		return fmt.Errorf("--dataset-name %s is not supported: want random, sharegpt or burstgpt, "+
			"or give the lengths of its requests with --trace", dataset)
	}
	spec.Rate = cmp.Or(spec.Rate, math.Inf(1))
	if spec.Duration == 0 {
		spec.Requests = cmp.Or(spec.Requests, defaultPrompts)
	}
	return nil
}

// url returns the address to send to. As in vLLM, a base URL wins over a host and a port.
func (p Pasted) url(base string) (string, error) {
	if base == "" {
		if !p.Serve && p.Host == "" && p.Port == 0 {
			return "", errors.New("give the server's address: --url http://HOST:PORT, or --host and --port")
		}
		host := strings.Trim(cmp.Or(p.Host, defaultHost), "[]")
		base = "http://" + net.JoinHostPort(host, strconv.Itoa(cmp.Or(p.Port, defaultPort)))
	}
	if p.Endpoint == "" {
		return base, nil
	}
	path := "/" + strings.Trim(p.Endpoint, "/")
	if !strings.HasSuffix(path, "/v1/completions") && !strings.HasSuffix(path, "/v1/chat/completions") {
		return "", fmt.Errorf("--endpoint %s is not supported: want /v1/completions or /v1/chat/completions", p.Endpoint)
	}
	return strings.TrimSuffix(strings.TrimRight(base, "/"), "/v1") + path, nil
}
