package gaudi

import (
	"math"
	"math/big"
)

// pow is x**y rounded correctly, as the C library under the engine's Python gives it. The engine
// rounds such powers up to whole steps, so where one is all but whole, like 64**(5/6), the last
// bit picks the bucket, and [math.Pow] is not good to the last bit. x is positive.
func pow(x, y float64) float64 {
	const precision = 128
	result := new(big.Float).SetPrec(precision).SetInt64(1)
	root := new(big.Float).SetPrec(precision).SetFloat64(x)
	// y is a finite binary fraction below 2, and each of its bits stands for a repeated square root.
	for y > 0 {
		whole, fraction := math.Modf(y)
		if whole == 1 {
			result.Mul(result, root)
		}
		root.Sqrt(root)
		y = 2 * fraction
	}
	rounded, _ := result.Float64()
	return rounded
}
