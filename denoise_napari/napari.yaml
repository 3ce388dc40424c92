name: priorfree-denoise
display_name: Denoise
categories: [Image Processing]
contributions:
  commands:
    - id: priorfree-denoise.create_widget
      python_name: denoise_napari.widget:DenoiseWidget
      title: Denoise the selected layer
  widgets:
    - command: priorfree-denoise.create_widget
      display_name: Denoise
  menus:
    napari/layers/filter:
      - command: priorfree-denoise.create_widget
