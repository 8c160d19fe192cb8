package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/bucketwarm/bucketwarm/configfiles"
)

type mergeResult struct {
	File   string `json:"file"`
	Inputs int    `json:"inputs"`
	Runs   int    `json:"runs"`
	Steps  int64  `json:"steps"`
	Shapes int    `json:"shapes"`
	// Repeated are the inputs that were left out because the others hold all their steps.
	Repeated []string `json:"repeated"`
}

func newMergeCommand() *cobra.Command {
	var output string
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "merge INPUT... -o FILE",
		Short: "Add up the usage of replicas, or unite bucket files",
		Long: `Add up usage tables and /usage URLs, or unite bucket files of any format.

Inputs made for different engines, models or limits are refused; kv_blocks may differ. A run that is
in several inputs counts once, at its latest. FILE may be one of the inputs.`,
		Example: `  bucketwarm merge replica-*.usage.csv -o all.usage.csv
  bucketwarm merge http://replica-0:9090/usage http://replica-1:9090/usage -o all.usage.csv
  bucketwarm merge day.yaml night.yaml -o both.yaml`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, sources []string) error {
			kind, err := commonKind(sources)
			if err != nil {
				return err
			}
			if kind == configfiles.BucketKind {
				return mergeBuckets(cmd, sources, output)
			}
			return mergeUsage(cmd, sources, output, &http.Client{Timeout: timeout})
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", "", "`FILE` to write; - prints usage without its origin")
	cmd.Flags().DurationVar(&timeout, "timeout", 30*time.Second, "how long to wait for each URL")
	cobra.CheckErr(cmd.MarkFlagRequired("output"))
	addJSONFlag(cmd)
	return cmd
}

// commonKind tells what the sources hold: buckets if any has them, and otherwise usage.
func commonKind(sources []string) (configfiles.Kind, error) {
	examples := map[configfiles.Kind]string{}
	for _, source := range slices.Backward(sources) {
		if address := webAddress(source); address != nil {
			examples[configfiles.UsageKind] = address.Redacted()
			continue
		}
		kind, err := configfiles.KindOf(source)
		if err != nil {
			return 0, err
		}
		examples[kind] = source
	}
	buckets, usage := examples[configfiles.BucketKind], examples[configfiles.UsageKind]
	switch {
	case buckets != "" && usage != "":
		return 0, fmt.Errorf("%s has buckets and %s has usage: merge one kind at a time", buckets, usage)
	case buckets != "":
		return configfiles.BucketKind, nil
	}
	return configfiles.UsageKind, nil
}

func mergeBuckets(cmd *cobra.Command, paths []string, output string) error {
	inputs, err := readInputs(cmd.Context(), paths, func(_ context.Context, path string) (configfiles.Input[configfiles.File], error) {
		file, err := configfiles.ReadFile(path)
		return configfiles.Input[configfiles.File]{Name: path, Value: file}, err
	})
	if err != nil {
		return err
	}
	union, err := configfiles.Unite(inputs...)
	if err != nil {
		return err
	}
	return writeBuckets(cmd, output, union)
}

func mergeUsage(cmd *cobra.Command, sources []string, output string, client *http.Client) error {
	inputs, err := readInputs(cmd.Context(), sources, func(ctx context.Context, source string) (in configfiles.Input[configfiles.Recording], err error) {
		if address := webAddress(source); address != nil {
			in.Name = address.Redacted()
			in.Value, err = fetchUsage(ctx, client, address)
		} else {
			in.Name = source
			in.Value, err = configfiles.ReadUsage(source)
		}
		return in, err
	})
	if err != nil {
		return err
	}
	sum, repeated, err := configfiles.Merge(inputs...)
	if err != nil {
		return err
	}
	if output == "-" {
		return sum.WriteTable(cmd.OutOrStdout())
	}
	if err := configfiles.WriteUsage(output, sum); err != nil {
		return err
	}
	result := mergeResult{output, len(inputs), len(sum.Runs), sum.Usage.Steps(), len(sum.Usage), append([]string{}, repeated...)}
	return printResult(cmd, result, func(w io.Writer) {
		for _, name := range repeated {
			fmt.Fprintf(w, "left out %s: the other inputs hold all its steps\n", name)
		}
		fmt.Fprintf(w, "wrote %s: %d steps in %d shapes\n", output, result.Steps, result.Shapes)
	})
}

// readInputs reads several sources at a time, and keeps their order.
func readInputs[T any](ctx context.Context, sources []string, read func(context.Context, string) (T, error)) ([]T, error) {
	inputs := make([]T, len(sources))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for i, source := range sources {
		group.Go(func() (err error) {
			inputs[i], err = read(ctx, source)
			return err
		})
	}
	return inputs, group.Wait()
}

// webAddress is source as a URL, or nil if it names a file. A bare host means its /usage route.
func webAddress(source string) *url.URL {
	address, err := url.Parse(source)
	if err != nil || address.Scheme != "http" && address.Scheme != "https" {
		return nil
	}
	if address.Path == "" || address.Path == "/" {
		address.Path = "/usage"
	}
	return address
}

func fetchUsage(ctx context.Context, client *http.Client, address *url.URL) (configfiles.Recording, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return configfiles.Recording{}, err
	}
	response, err := client.Do(request)
	if err != nil {
		return configfiles.Recording{}, err
	}
	defer response.Body.Close() //nolint:errcheck // only read
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 200))
		return configfiles.Recording{}, fmt.Errorf("%s answered %s %q: want the /usage route of bucketwarm serve or run", address.Redacted(), response.Status, reason)
	}
	return configfiles.DecodeUsage(address.Redacted(), response.Body, response.Header.Get(configfiles.OriginHeader))
}
