//go:build !cgo

package decoder

const hasXLA = false
