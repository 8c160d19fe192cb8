package gaudi

import (
	"fmt"
	"math"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Main is the [bucketing.Defaults.Version] of vllm-gaudi's main branch at commit 091bbadd.
const Main = "main"

// A release is what sets one version's own list apart from the others'.
type release struct {
	name string
	// decodeCeiling is the most decode blocks on the exponential list.
	decodeCeiling func(limits bucketing.Limits) int
	// addsWideSizes means that a ceiling above three times the cache gets further sizes.
	addsWideSizes bool
	// linearStopsAtCache means that no decode on the linear list names more blocks than the cache has.
	linearStopsAtCache bool
	// lacksPaddingAware means that the release is older than that strategy.
	lacksPaddingAware bool
}

// releases has the newest release first.
var releases = []release{
	{name: "0.26", decodeCeiling: everyDecode, addsWideSizes: true},
	{name: "0.24", decodeCeiling: everyDecode, addsWideSizes: true},
	{name: "0.21", decodeCeiling: everyDecode},
	{name: "0.19", decodeCeiling: thirdOfCacheEach, linearStopsAtCache: true, lacksPaddingAware: true},
	{name: Main, decodeCeiling: threeCachesIfDense, addsWideSizes: true},
}

// findRelease takes "0.26", "v0.26.0" and the like. With no version it gives the newest release.
func findRelease(version string) (release, error) {
	var names []string
	for _, r := range releases {
		if version == "" || strings.HasPrefix(strings.TrimPrefix(version, "v")+".", r.name+".") {
			return r, nil
		}
		names = append(names, r.name)
	}
	return release{}, fmt.Errorf("the default set of %s %q is not known: want one of %s",
		Name, version, strings.Join(names, ", "))
}

// threeCaches is how far past the cache some releases allow for shared prefixes.
func threeCaches(limits bucketing.Limits) int { return 3 * limits.KVBlocks }

// everyDecode allows every sequence its full length.
func everyDecode(limits bucketing.Limits) int {
	blocks := limits.MaxNumSeqs * sequenceBlocks(limits)
	if limits.ContiguousPA {
		return min(blocks, limits.KVBlocks)
	}
	return blocks
}

// thirdOfCacheEach allows every sequence a third of the cache.
func thirdOfCacheEach(limits bucketing.Limits) int {
	if limits.ContiguousPA {
		return limits.KVBlocks
	}
	return max(threeCaches(limits), min(everyDecode(limits), limits.KVBlocks*limits.MaxNumSeqs/3))
}

// threeCachesIfDense stops at three times the cache, except for a hybrid model.
func threeCachesIfDense(limits bucketing.Limits) int {
	if limits.SizeMultiple > 1 {
		return everyDecode(limits)
	}
	return min(everyDecode(limits), threeCaches(limits))
}

// decodeBlockSizes is how many block counts the exponential list spreads up to its ceiling.
func (r release) decodeBlockSizes(limits bucketing.Limits) int {
	ceiling := r.decodeCeiling(limits)
	count := ceilLog2(ceiling) + 1
	if r.addsWideSizes && ceiling > threeCaches(limits) {
		count += int(math.Ceil(math.Log2(float64(ceiling)/float64(threeCaches(limits))))) + 1
	}
	return count
}
