// Package xla compiles the decoder for each bucket with a PJRT plugin. Every graph has fixed
// shapes, so padding costs as much time as real tokens do.
package xla

// Name is the backend's name in flags.
const Name = "xla"
