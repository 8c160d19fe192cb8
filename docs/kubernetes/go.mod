module github.com/bucketwarm/bucketwarm/docs/kubernetes

go 1.26.0
