package calibrate_test

import (
	"context"
	"fmt"
	"log"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/calibrate"
	"github.com/bucketwarm/bucketwarm/device"
)

// Run this with VLLM_HPU_CALIBRATE_BUCKETS=true and VLLM_HPU_BUCKET_CFG=buckets.yaml to save the
// buckets that it uses, and then with the second variable alone to warm only those.
func Example() {
	// Your compiler goes here. Warmup calls each result once, with no tokens.
	compile := func(_ context.Context, bucket bucketing.Shape) (device.RunFunc[[]int, string], error) {
		return func(_ context.Context, tokens []int) (string, error) {
			return fmt.Sprint(len(tokens), " tokens ran in ", bucket), nil
		}, nil
	}
	ctx := context.Background()
	config, err := calibrate.FromEnv(bucketing.Limits{MaxNumSeqs: 8, MaxModelLen: 2048})
	if err != nil {
		log.Fatal(err)
	}
	runtime, err := calibrate.Start(ctx, config, device.CompileFunc[[]int, string](compile))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(runtime.Run(ctx, bucketing.PrefillShape(1, 100, 0), make([]int, 100)))
	if err := runtime.Close(); err != nil {
		log.Fatal(err)
	}
	// Output: 100 tokens ran in (prefill, 1, 128) <nil>
}
