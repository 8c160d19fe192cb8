module github.com/bucketwarm/bucketwarm/docs/kubernetes

go 1.26.0

require (
	go.yaml.in/yaml/v2 v2.4.3 // indirect
	k8s.io/api v0.36.6 // indirect
	k8s.io/apimachinery v0.36.6 // indirect
	sigs.k8s.io/yaml v1.6.0 // indirect
)
