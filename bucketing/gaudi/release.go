package gaudi

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/bucketwarm/bucketwarm/bucketing"
)

// Main is the [bucketing.Defaults.Version] of vllm-gaudi's main branch at commit 091bbadd.
const Main = "main"

// A release is what sets one version's own list apart from the others'.
type release struct {
	// minor is the 26 of 0.26. The main branch has none.
	minor int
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
	{minor: 26, decodeCeiling: everyDecode, addsWideSizes: true},
	{minor: 24, decodeCeiling: everyDecode, addsWideSizes: true},
	{minor: 21, decodeCeiling: everyDecode},
	{minor: 19, decodeCeiling: thirdOfCacheEach, linearStopsAtCache: true, lacksPaddingAware: true},
}

var mainBranch = release{decodeCeiling: threeCachesIfDense, addsWideSizes: true}

// packageVersion matches what the engine's package calls itself, such as v0.26.0 or 0.19.1.post1.
var packageVersion = regexp.MustCompile(`^v?(\d{1,4})\.(\d{1,4})(\D.*)?$`)

// findRelease returns the release whose formulas are the best estimate for a version. That is the
// newest release that is no newer, or Main for a build from source. With no version it is the newest.
func findRelease(version string) (release, error) {
	if version == "" {
		return releases[0], nil
	}
	match := packageVersion.FindStringSubmatch(version)
	if version == Main || match != nil && strings.Contains(match[3], "dev") {
		return mainBranch, nil
	}
	if match == nil {
		return release{}, fmt.Errorf("%q is no version of %s: want a release such as %s, or %s",
			version, Name, releases[0].name(), Main)
	}
	major, _ := strconv.Atoi(match[1]) // the pattern allows only short numbers
	minor, _ := strconv.Atoi(match[2])
	for _, r := range releases {
		if major > 0 || minor >= r.minor {
			return r, nil
		}
	}
	return release{}, fmt.Errorf("the default set of %s %s is not modelled, only that of %s and later: %w",
		Name, version, releases[len(releases)-1].name(), errors.ErrUnsupported)
}

func (r release) name() string {
	if r.minor == 0 {
		return Main
	}
	return fmt.Sprint("0.", r.minor)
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
