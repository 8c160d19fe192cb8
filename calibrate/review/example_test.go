package review_test

import (
	"fmt"
	"log"

	"github.com/bucketwarm/bucketwarm/bucketing"
	"github.com/bucketwarm/bucketwarm/bucketing/plan"
	"github.com/bucketwarm/bucketwarm/calibrate/review"
	"github.com/bucketwarm/bucketwarm/configfiles"
)

// This judges a set that has holes, and plans a safe one for its traffic. For files on disk,
// [review.Settings.Open] takes the place of Resolve.
func Example() {
	settings := review.Settings{Origin: configfiles.Origin{
		Engine: "vllm-gaudi",
		Limits: bucketing.Limits{MaxNumSeqs: 8, MaxNumBatchedTokens: 512, MaxModelLen: 512, BlockSize: 128, KVBlocks: 32},
	}}
	subject, err := settings.Resolve(review.Inputs{
		File: configfiles.File{Buckets: bucketing.NewSet(bucketing.DecodeShape(4, 16))},
		Recording: configfiles.Recording{Usage: bucketing.Usage{
			bucketing.PrefillShape(1, 100, 0): 10,
			bucketing.DecodeShape(3, 9):       500,
		}},
	})
	if err != nil {
		log.Fatal(err)
	}
	verdict := subject.Assess()
	fmt.Println("safe:", verdict.Safe, "cold steps:", verdict.ColdSteps)

	planned, err := subject.Plan(plan.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("safe:", planned.Verdict.Safe, "cold steps:", planned.Verdict.ColdSteps)
	// Output:
	// safe: false cold steps: 10
	// safe: true cold steps: 0
}
