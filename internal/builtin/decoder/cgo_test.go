//go:build cgo

package decoder

const hasXLA = true
