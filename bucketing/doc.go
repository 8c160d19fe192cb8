// Package bucketing is the core of bucketwarm. It does no I/O and knows no engine by name.
//
// An accelerator runs a model through graphs that were compiled for fixed sizes. A [Shape] is the
// sizes that one forward pass needs, and a bucket is a shape that has a graph. The engine pads each
// pass up to a bucket of its [Set]. A pass that fits none is a miss, and on most engines it waits for
// a compile.
//
// Three things decide how good a set is:
//
//   - [Rules] say what one engine does under fixed [Limits]: which shapes it can run, which bucket it
//     picks, and its own list, the set that it warms when it is left alone.
//   - [Usage] says how often each shape ran, and [Times] how long each bucket took.
//   - A [CostModel] prices any shape on one device.
//
// [Assess] puts them together and says whether a set is safe: whether it leaves the engine no worse
// off than its own list does. Package plan chooses safe sets, and each other package below this one
// has the rules of one engine.
package bucketing
