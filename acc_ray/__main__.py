from acc_ray.cli.main import main

main()
