name: text8
