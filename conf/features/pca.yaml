name: pca
size: 64
components: 200
